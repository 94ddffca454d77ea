# A Docker pool. Docker gives every container the same first `gpus` GPUs, so the pool runs one at a time.
job_configuration:
  name: "{{ name }}"
  command: "{{ command }}"
  labels: "{{ labels }}"
  image: "{{ image }}"
  image_pull_policy: "{{ image_pull_policy }}"
  network_mode: "{{ network_mode }}"
  auto_remove: true
  stream_output: true
  env:
    PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
    HF_HUB_CACHE: "{{ hub_cache }}"
  volumes: ["{{ home }}:{{ home }}"]
  container_create_kwargs:
    shm_size: "{{ shared_memory_gib }}g"
    device_requests: [{Driver: nvidia, Count: "{{ gpus }}", Capabilities: [[gpu]]}]
variables:
  type: object
  properties:
    gpus: {type: integer, minimum: 0, default: 1}
    shared_memory_gib: {type: integer, default: 64, description: Holds two versions of the weights.}
    home: {type: string, description: "WINNOW_HOME, mounted at the same path."}
    hub_cache: {type: string, description: "Where models are downloaded to, once for all containers."}
    image: {type: string}
    image_pull_policy: {type: string, default: IfNotPresent}
    network_mode: {type: string}
    name: {type: string}
    command: {type: string}
    labels: {type: object}
    env: {type: object}
