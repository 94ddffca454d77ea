# Winnow's deployments. `winnow deploy` and `winnow up` register these and create their pools. Once the pools exist,
#     WINNOW_HOME=/shared/winnow prefect deploy --all --prefect-file deployments/prefect.yaml
# does the same. The flows come from the installed package.
name: winnow
pull:  # a step that does nothing: for an empty list, `prefect deploy` would put in one that needs this folder
  - prefect.deployments.steps.set_working_directory: {directory: .}

definitions:
  cpu: &cpu
    name: cpu
    tags: [winnow]
    work_pool:
      name: winnow-cpu
      job_variables: &job_variables
        env: {WINNOW_HOME: "{{ $WINNOW_HOME }}"}
  gpu: &gpu
    name: gpu
    tags: [winnow]
    work_pool: {name: winnow-gpu, job_variables: *job_variables}

deployments:
  - {<<: *cpu, entrypoint: flows.grpo.grpo}
  - {<<: *gpu, entrypoint: flows.grpo.grpo}
  - {<<: *cpu, entrypoint: flows.ab.ab}
  - {<<: *gpu, entrypoint: flows.ab.ab}
  - {<<: *cpu, entrypoint: flows.evaluation.evaluate}
  - {<<: *gpu, entrypoint: flows.evaluation.evaluate}
  - {<<: *cpu, entrypoint: flows.rehearsal.rehearse}
  # A sweep only waits for its runs, so it needs no GPU itself.
  - {<<: *cpu, entrypoint: flows.sweep.sweep, parameters: {deployment: grpo/cpu}}
  - {<<: *cpu, name: gpu, entrypoint: flows.sweep.sweep, parameters: {deployment: grpo/gpu}}
  # Nor does a nightly. It asks for as many GPUs as each of its recipes needs.
  - <<: *cpu
    entrypoint: flows.nightly.nightly
    parameters: {suite: smoke, deployment: grpo/cpu}
    schedules: [{cron: "0 2 * * *", slug: nightly}]
  - <<: *cpu
    name: gpu
    entrypoint: flows.nightly.nightly
    parameters: {suite: gpu, deployment: grpo/gpu}
