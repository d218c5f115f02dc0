"""What is measured: each op's shapes, inputs and peers."""
