# On-policy distillation in seconds, with no network: a tiny model learns to write as one of another family does.
defaults: smoke

distillation:
  teacher: builtin:tiny-moe
