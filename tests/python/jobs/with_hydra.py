import hydra
import lightning.pytorch as pl
import parts


@hydra.main(version_base=None)
def main(config):
    pl.seed_everything(config.seed, verbose=False)
    model = parts.Model(config.model)
    pl.Trainer(**parts.options()).fit(model, parts.Data())
    parts.report(model)


main()
