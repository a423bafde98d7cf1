"""What lies between a source and the model: Batch, Info, Op and Task. It does no I/O."""
