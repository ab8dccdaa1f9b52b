"""What a worker runs. Start at `trainer.py`, which has the loop, and `train_module.py`, which has one step."""
