# `smoke` on a tiny mixture of experts. The trainer sends each token to the experts that the generator chose.
defaults: smoke.yaml

policy:
  model_name: builtin:tiny-moe
  router_replay: {enabled: true}
