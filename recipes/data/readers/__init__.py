"""Where rows come from: files of any ordinary kind, folders, the hub, or a table in memory."""
