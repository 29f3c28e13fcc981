dist_man_MANS = docs/man/rng-ckpt.1 docs/man/rngckpt.3 docs/man/rng-ckpt-manifest.5 docs/man/rng_ckpt.8

completiondir = $(datadir)/bash-completion/completions
dist_completion_DATA = etc/completion/rng-ckpt

if WITH_SLURM
pkgdata_DATA = etc/plugstack.conf.d/rng-ckpt.conf
endif

etc/plugstack.conf.d/rng-ckpt.conf: $(srcdir)/etc/plugstack.conf.d/rng-ckpt.conf.in Makefile
	$(AM_V_GEN)$(MKDIR_P) etc/plugstack.conf.d && \
	sed 's|[@]plugindir@|$(plugindir)|' $(srcdir)/etc/plugstack.conf.d/rng-ckpt.conf.in >$@

CLEANFILES += etc/plugstack.conf.d/rng-ckpt.conf
EXTRA_DIST += etc/plugstack.conf.d/rng-ckpt.conf.in etc/cluster etc/container etc/packaging etc/testbed .dockerignore \
	LICENSE debian pyproject.toml setup.py tests/packaging tests/testbed tests/apptainer
