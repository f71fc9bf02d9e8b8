"""What surrounds the algorithm in a run: checks, workers, logs, caches and checkpoints. Start at train.py."""
