# A tiny mixture learns the task by SFT, and then teaches it to a dense model, which sees no reward. No network.
stages:
  teacher:
    defaults: smoke-sft
    policy: {model_name: "builtin:tiny-moe"}
  student:
    defaults: smoke-distillation
    policy: {model_name: "builtin:tiny"}
    distillation: {teacher: "stage:teacher"}
