name_or_path: Qwen/Qwen3.5-4B
