# Sizes are added with a plus, as for your own class: +model.width=64 +model.layers=2 +model.heads=4 +model.dropout=0
# None is listed here, so that none is passed on to a class given in model._target_.
_target_: workflows.train.models.Transformer
