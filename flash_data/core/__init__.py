"""What a batch is made from: the Task, columns, encoded images and the default collate."""
