"""From a dataset's name to token ids: splits, readers, layouts, records, and then prepared or prompts."""
