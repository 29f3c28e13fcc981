# One make for the whole tree. Each folder's local.mk adds its own targets.
ACLOCAL_AMFLAGS = -I build-aux/m4
AM_DISTCHECK_CONFIGURE_FLAGS = --enable-werror

AM_CPPFLAGS = -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 \
	-I$(srcdir)/lib/include -iquote $(srcdir)/lib -iquote $(srcdir)/plugin \
	$(JANSSON_CFLAGS) $(NETTLE_CFLAGS) $(PMIX_CFLAGS) $(SLURM_CFLAGS) \
	-DPMIX_LIBDIR='"$(PMIX_LIBDIR)"' -DSLURM_BINDIR='"$(SLURM_BINDIR)"' \
	-DHELPER_PATH='"$(pkglibexecdir)/task-exit"' -DSHIM_DIR='"$(pkgdatadir)/shim"'
AM_CFLAGS = -std=c11 $(WARNINGS)

bin_PROGRAMS =
check_PROGRAMS =
noinst_LTLIBRARIES =
CLEANFILES =
EXTRA_DIST = README.md CHANGELOG.md dev scripts docs examples bench .clang-format .clang-tidy
TESTS =

include lib/local.mk
include lib/check/local.mk
include lib/stop/local.mk
include lib/run/local.mk
include cli/local.mk
include plugin/local.mk
include etc/local.mk
include python/local.mk
include tests/local.mk
include tests/python/local.mk

dist-hook:
	find $(distdir) -depth -name __pycache__ -exec rm -rf {} +

# For the linters.
print-flags:
	@printf "%s\n" $(DEFS) $(AM_CPPFLAGS)

.PHONY: print-flags
