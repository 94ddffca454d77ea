def pool_launcher(cluster):
    return None
