// clang-format off
int next_class(int first) {
  int concept = first;
  return concept + 1;
}
// clang-format on
