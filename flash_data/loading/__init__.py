"""The Loader: who gets which sample when."""
