# A Kubernetes pool. Each run is a Job with `gpus` GPUs, shared memory, and WINNOW_HOME from a volume claim.
job_configuration:
  name: "{{ name }}"
  command: "{{ command }}"
  labels: "{{ labels }}"
  namespace: "{{ namespace }}"
  pod_watch_timeout_seconds: "{{ pod_watch_timeout_seconds }}"
  stream_output: true
  env:
    PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
  job_manifest:
    apiVersion: batch/v1
    kind: Job
    metadata: {generateName: "{{ name }}-", namespace: "{{ namespace }}", labels: "{{ labels }}"}
    spec:
      backoffLimit: 0
      ttlSecondsAfterFinished: 86400
      template:
        spec:
          parallelism: 1
          completions: 1
          restartPolicy: Never
          serviceAccountName: "{{ service_account_name }}"
          nodeSelector: "{{ node_selector }}"
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: prefect-job
              image: "{{ image }}"
              args: "{{ command }}"
              env:
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              resources:
                limits: {nvidia.com/gpu: "{{ gpus }}"}
              volumeMounts:
                - {name: home, mountPath: "{{ home }}"}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: home, persistentVolumeClaim: {claimName: "{{ volume_claim }}"}}
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: "{{ shared_memory_gib }}Gi"}}
variables:
  type: object
  properties:
    gpus: {type: integer, minimum: 0, default: 1}
    shared_memory_gib: {type: integer, default: 64, description: Holds two versions of the weights.}
    home: {type: string, description: "WINNOW_HOME, where the volume claim is mounted."}
    volume_claim: {type: string}
    image: {type: string}
    namespace: {type: string, default: default}
    service_account_name: {type: string}
    node_selector: {type: object}
    pod_watch_timeout_seconds: {type: integer, default: 3600, description: How long a pod may wait for its GPUs.}
    name: {type: string}
    command: {type: string}
    labels: {type: object}
    env: {type: object}
