#include <new>

void* reserve(int bytes) throw(std::bad_alloc) { return operator new(bytes); }
