"""Converts what only SFT and DPO recipes have: their validation's size, and their options for tokens."""

from rl_core.config.nemo.conversion import Conversion

_TOKEN_OPTIONS = ("add_bos", "add_eos", "add_generation_prompt")


def convert_stored_objective(conversion: Conversion, section: str) -> None:
    """`section` is `sft` or `dpo`."""
    conversion.put(section, {})  # It chooses the objective, even if all its keys are at Winnow's defaults.
    batches = conversion.take(f"{section}.val_batches", 0)
    batch_size = conversion.take(f"{section}.val_global_batch_size", 0)
    if batches > 0 and batch_size > 0:
        conversion.put(f"{section}.max_val_samples", batches * batch_size)
    options = [conversion.take(f"data.{name}") for name in _TOKEN_OPTIONS]
    if any(option is not None for option in options):
        conversion.notes.append(
            "data.add_bos, add_eos and add_generation_prompt have no counterpart. A conversation begins as the chat "
            "template writes it. Winnow trains on the token that ends a reply, and not on the header before it."
        )
