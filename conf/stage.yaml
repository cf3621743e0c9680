# workflows.stage needs nothing but the keys that every workflow has.
{}
