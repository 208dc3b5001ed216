#include <TH/TH.h>
#include <THC/THC.h>

double dot_product(double* x, double* y) { return THDoubleBlas_dot(3, x, 1, y, 1); }
