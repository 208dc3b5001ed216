"""The functions that each C++ standard added to namespace std, or gave new overloads.

They come from comparing libstdc++ under -std=c++11, 14, 17 and 20. Left out are types and
variables, with which a clash is an error, and overloads that need a type of the same standard.
"""

from dataclasses import dataclass

ANY_COUNT = range(64)


@dataclass(frozen=True)
class StdFunction:
    name: str
    year: int
    counts: range  # Of arguments.
    objects: int  # So many of the first arguments cannot be numbers.

    @property
    def is_global(self) -> bool:
        """<math.h>, which Python.h and nvcc include, puts these outside std too."""
        return self.name in ("lerp", "hypot")


def _added(year: int, least: int, most: int, names: str, objects: int = 0) -> list[StdFunction]:
    return [StdFunction(name, year, range(least, most + 1), objects) for name in names.split()]


def _special(count: int, names: str) -> list[StdFunction]:
    spellings = (name + suffix for name in names.split() for suffix in ("", "f", "l"))
    return _added(2017, count, count, " ".join(spellings))


_ON_NUMBERS = [
    *_added(2014, 2, 2, "exchange"),
    *_added(2017, 1, 1, "as_const"),
    *_added(2017, 2, 2, "gcd lcm aligned_alloc"),
    *_added(2017, 3, 3, "hypot"),
    *_added(2017, 3, 4, "clamp"),
    *_special(1, "comp_ellint_1 comp_ellint_2 expint riemann_zeta"),
    *_special(2, "beta comp_ellint_3 ellint_1 ellint_2 hermite laguerre legendre sph_bessel"),
    *_special(2, "cyl_bessel_i cyl_bessel_j cyl_bessel_k cyl_neumann sph_neumann"),
    *_special(3, "assoc_laguerre assoc_legendre ellint_3 sph_legendre"),
    *_added(2020, 1, 1, "bit_cast bit_ceil bit_floor bit_width has_single_bit popcount in_range"),
    *_added(2020, 1, 1, "countl_one countl_zero countr_one countr_zero"),
    *_added(2020, 2, 2, "midpoint rotl rotr cmp_equal cmp_not_equal"),
    *_added(2020, 2, 2, "cmp_less cmp_less_equal cmp_greater cmp_greater_equal"),
    *_added(2020, 3, 3, "lerp"),
    *_added(2014, 0, 63, "make_unique"),
    *_added(2017, 0, 63, "make_any make_optional"),
    *_added(2017, 0, 0, "uncaught_exceptions"),
    *_added(2020, 0, 0, "is_constant_evaluated"),
    *_added(2020, 0, 1, "make_unique_for_overwrite make_shared_for_overwrite"),
]
_ON_OBJECTS = [
    *_added(2014, 1, 1, "cbegin cend rbegin rend crbegin crend make_reverse_iterator", 1),
    *_added(2014, 1, 3, "quoted", 1),
    *_added(2014, 4, 5, "equal mismatch is_permutation", 4),
    *_added(2017, 1, 1, "size data empty launder destroy_at not_fn make_from_tuple", 1),
    *_added(2017, 1, 1, "reinterpret_pointer_cast", 1),
    *_added(2017, 1, 63, "invoke visit", 1),
    *_added(2017, 2, 2, "apply destroy", 2),
    *_added(2017, 2, 2, "uninitialized_default_construct uninitialized_value_construct", 2),
    *_added(2017, 2, 2, "uninitialized_default_construct_n uninitialized_value_construct_n", 1),
    *_added(2017, 2, 2, "destroy_n timespec_get", 1),
    *_added(2017, 2, 4, "reduce", 2),
    *_added(2017, 3, 3, "for_each_n uninitialized_move_n", 1),
    *_added(2017, 3, 3, "search uninitialized_move", 3),
    *_added(2017, 3, 5, "from_chars to_chars", 2),
    *_added(2017, 3, 5, "inclusive_scan exclusive_scan", 3),
    *_added(2017, 4, 6, "transform_reduce transform_inclusive_scan transform_exclusive_scan", 2),
    *_added(2017, 5, 5, "sample", 3),
    *_added(2020, 1, 1, "ssize to_address to_array assume_aligned", 1),
    *_added(2020, 1, 1, "atomic_notify_one atomic_notify_all", 1),
    *_added(2020, 1, 63, "bind_front construct_at make_obj_using_allocator", 1),
    *_added(2020, 1, 63, "uninitialized_construct_using_allocator", 1),
    *_added(2020, 1, 63, "uses_allocator_construction_args allocate_shared_for_overwrite", 1),
    *_added(2020, 2, 2, "erase erase_if", 1),
    *_added(2020, 2, 3, "atomic_wait atomic_wait_explicit", 1),
    *_added(2020, 3, 3, "shift_left shift_right", 2),
    *_added(2020, 4, 5, "lexicographical_compare_three_way", 4),
]
FUNCTIONS = {function.name: function for function in (*_ON_NUMBERS, *_ON_OBJECTS)}


def added_between(written_for: int, compiled_as: int) -> list[StdFunction]:
    return [each for each in FUNCTIONS.values() if written_for < each.year <= compiled_as]
