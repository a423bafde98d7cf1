"""Statistics: how they are measured, which ones a Policy goes by, and normalising with them."""
