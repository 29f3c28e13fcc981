if WITH_SLURM
pkgdata_DATA = etc/plugstack.conf.d/rng-ckpt.conf
endif

etc/plugstack.conf.d/rng-ckpt.conf: $(srcdir)/etc/plugstack.conf.d/rng-ckpt.conf.in Makefile
	$(AM_V_GEN)$(MKDIR_P) etc/plugstack.conf.d && \
	sed 's|[@]plugindir@|$(plugindir)|' $(srcdir)/etc/plugstack.conf.d/rng-ckpt.conf.in >$@

CLEANFILES += etc/plugstack.conf.d/rng-ckpt.conf
EXTRA_DIST += etc/plugstack.conf.d/rng-ckpt.conf.in etc/cluster etc/container .dockerignore
