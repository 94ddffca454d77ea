def publish_summary(folder, status):
    return None
