"""Every way to start a flow: the command line, the local stack, and deployments on work pools."""
