"""What a checkpoint may hold beside its decoder: head, towers, draft, tokenizer and pooling."""
