"""Reads the conversations and the preference pairs that SFT and DPO train on."""
