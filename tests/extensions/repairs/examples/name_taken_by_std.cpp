#include <math.h>

inline float lerp(float a, float b, float t) { return a + t * (b - a); }

float halfway(float a, float b) { return lerp(a, b, 0.5f); }
