# A process pool. Each run claims `gpus` of the host's GPUs, and waits until that many are free.
job_configuration:
  name: "{{ name }}"
  command: "{{ command }}"
  labels: "{{ labels }}"
  stream_output: true
  env:
    WINNOW_GPUS: "{{ gpus }}"
    PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
variables:
  type: object
  properties:
    gpus: {type: integer, minimum: 0, default: 1}
    name: {type: string}
    command: {type: string}
    labels: {type: object}
    env: {type: object}
