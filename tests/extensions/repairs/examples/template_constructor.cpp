template <typename T>
struct Box {
  Box<T>(T value) : value(value) {}
  ~Box<T>() {}
  T value;
};

Box<int> box(1);
