flagging:
  resources_servers:
    flagging: {entrypoint: app.py, domain: other}
flagging_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: flagging}
      model_server: {type: responses_api_models, name: policy_model}
