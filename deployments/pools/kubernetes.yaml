# A Kubernetes pool. Each run is a Job with `gpus` GPUs, shared memory, and WINNOW_HOME from a volume claim.
job_configuration:
  name: "{{ name }}"
  command: "{{ command }}"
  labels: "{{ labels }}"
  namespace: "{{ namespace }}"
  env:
    PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
    HF_HUB_CACHE: "{{ hub_cache }}"
  job_manifest:
    apiVersion: batch/v1
    kind: Job
    metadata: {generateName: "{{ name }}-", namespace: "{{ namespace }}", labels: "{{ labels }}"}
    spec:
      backoffLimit: 0  # A preempted run goes back to Prefect, which makes a new Job.
      podReplacementPolicy: Failed  # Otherwise a pod that is still saving counts as failed, and its run as crashed.
      ttlSecondsAfterFinished: 86400
      template:
        spec:
          parallelism: 1
          completions: 1
          restartPolicy: Never
          terminationGracePeriodSeconds: "{{ grace_period_seconds }}"
          imagePullSecrets: "{{ image_pull_secrets }}"
          serviceAccountName: "{{ service_account_name }}"
          nodeSelector: "{{ node_selector }}"
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: prefect-job
              image: "{{ image }}"
              args: "{{ command }}"
              env:
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              envFrom:
                - secretRef: {name: "{{ secret }}", optional: true}
              resources:
                requests: {cpu: "{{ cpu_request }}", memory: "{{ memory_request }}"}
                limits: {nvidia.com/gpu: "{{ gpus }}", memory: "{{ memory_limit }}"}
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
    hub_cache: {type: string, description: "Where models are downloaded to, once for all pods."}
    volume_claim: {type: string}
    image: {type: string}
    namespace: {type: string, default: default}
    service_account_name: {type: string}
    node_selector: {type: object}
    image_pull_secrets: {type: array, description: "A list such as [{name: registry}]."}
    secret: {type: string, default: winnow, description: A Secret whose keys become environment variables.}
    cpu_request: {type: [string, number], default: "8"}
    memory_request: {type: string, default: 64Gi, description: What is written to shared memory counts too.}
    memory_limit: {type: string}
    grace_period_seconds: {type: integer, default: 600, description: A training pass and a checkpoint must fit.}
    name: {type: string}
    command: {type: string, default: python -P -m deployments.pod}
    labels: {type: object}
    env: {type: object}
