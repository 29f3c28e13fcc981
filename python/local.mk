# The package is pure Python and serves every interpreter, so it goes in no site-packages and is not byte-compiled.
EXTRA_DIST += python/rngckpt python/shim python/rngckpt.pth ruff.toml mypy.ini

PYTHON_FILES = cd '$(srcdir)/python' && find rngckpt shim -type f \( -name '*.py' -o -path '*.dist-info/*' \) | sort
PYTHON_TARGET = case $$file in shim/*) target=$$file ;; *) target=python/$$file ;; esac; \
	target='$(DESTDIR)$(pkgdatadir)'/$$target
PYTHON_LIBRARY_LINK = $(DESTDIR)$(pkgdatadir)/python/rngckpt/librngckpt.so.0

# A module that an earlier release left could hide one of this release.
install-python:
	for file in $$($(PYTHON_FILES)); do $(PYTHON_TARGET); \
		$(MKDIR_P) "$${target%/*}" && $(INSTALL_DATA) '$(srcdir)/python'/$$file "$$target" || exit 1; \
	done
	cd '$(DESTDIR)$(pkgdatadir)/python' && for file in $$(find rngckpt -name '*.py'); do \
		test -e '$(abs_srcdir)/python'/$$file || rm -f $$file; \
	done
	ln -sfnr '$(DESTDIR)$(libdir)' '$(PYTHON_LIBRARY_LINK)'
	ln -sfn "$$(readlink '$(PYTHON_LIBRARY_LINK)')/librngckpt.so.0" '$(PYTHON_LIBRARY_LINK)'

uninstall-python:
	rm -rf '$(DESTDIR)$(pkgdatadir)/python/rngckpt' '$(DESTDIR)$(pkgdatadir)/shim'

install-data-local: install-python
uninstall-local: uninstall-python
.PHONY: install-python uninstall-python
