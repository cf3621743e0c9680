# For a workflow that needs nothing but the keys that all have.
{}
