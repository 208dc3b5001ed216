"""Which function an unqualified call reaches. The hook uses this, so it needs no dependency."""
