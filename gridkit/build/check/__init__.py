"""The test of every kernel that ends an install or a rebuild. No torch."""
