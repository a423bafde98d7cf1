"""Parquet, Arrow and Hugging Face tables as sources."""
