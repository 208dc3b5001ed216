"""Facts -> plan -> compile -> audit -> self-test, and the build backend that runs them."""
