"""Preference training (DPO and its family). `train.py` and `trainers.py` are the place to start reading."""
