"""What to build with: compilers, toolkits, the choice among them, and fetching. No torch."""
