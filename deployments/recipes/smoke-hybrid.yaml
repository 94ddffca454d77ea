# `smoke` on a tiny hybrid, built like Nemotron Nano: a Mamba layer, an attention layer and a mixture of experts.
defaults: smoke.yaml

policy:
  model_name: builtin:tiny-hybrid
