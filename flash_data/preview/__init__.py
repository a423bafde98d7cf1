"""Pictures of batches. `drawing` is the kit that every Task draws with, and `generic` draws any batch."""
