# Sizes are added with a plus, as for your own class: +model.width=32 +model.hidden=128 +model.dropout=0
_target_: workflows.train.models.CNN
