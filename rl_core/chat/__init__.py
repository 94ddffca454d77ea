"""Between messages and tokens: chat templates, the tokenizer, replies and tool calls."""
