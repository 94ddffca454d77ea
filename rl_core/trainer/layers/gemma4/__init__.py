"""The layers of Gemma 4, which pass more than the hidden state from one to the next."""
