# Build with: rpmbuild -tb rng-ckpt-VERSION.tar.gz

# Slurm loads a plugin only if it was built for the same release, such as 24.11.
%global slurm_number %(sed -n 's/^#define SLURM_VERSION_NUMBER //p' %{_includedir}/slurm/slurm_version.h)
%global slurm_release %{lua: local n = tonumber(rpm.expand("%{slurm_number}")) or 0
print(string.format("%d.%02d", math.floor(n / 65536), math.floor(n / 256) % 256))}

# The Python package serves whatever interpreter a job runs.
%global __brp_python_bytecompile %{nil}

Name:           rng-ckpt
Version:        0.2.0
Release:        1%{?dist}
Summary:        Exact restarts of jobs that draw random numbers
License:        MIT
Source0:        %{name}-%{version}.tar.gz
BuildRequires:  gcc make pkgconfig jansson-devel nettle-devel pmix-devel slurm-devel
Recommends:     pmix

%description
With rng-ckpt, a job that is stopped at a checkpoint and started again ends
with the same bits as one that never stopped. This package has the library,
the command and the Python package.

%package devel
Summary:        Headers of librngckpt
Requires:       %{name}%{?_isa} = %{version}-%{release}

%description devel
What a program in C, C++ or Fortran needs to be built with librngckpt.

%package slurm
Summary:        Slurm plugin that adds --rng-ckpt to sbatch, salloc and srun
Requires:       %{name}%{?_isa} = %{version}-%{release}
Requires:       slurm >= %{slurm_release}, slurm < %{slurm_release}.99

%description slurm
The SPANK plugin of rng-ckpt, for login and compute nodes. It is active once
plugstack.conf includes plugstack.conf.d/*.conf.

%prep
%setup -q

%build
%configure
%make_build

%install
%make_install
find %{buildroot} -name '*.la' -delete
mkdir -p %{buildroot}%{_sysconfdir}/slurm/plugstack.conf.d
mv %{buildroot}%{_datadir}/rng-ckpt/rng-ckpt.conf %{buildroot}%{_sysconfdir}/slurm/plugstack.conf.d

%files
%license LICENSE
%doc README.md CHANGELOG.md docs/*.md
%{_bindir}/rng-ckpt
%{_libdir}/librngckpt.so.*
%dir %{_datadir}/rng-ckpt
%{_datadir}/rng-ckpt/python
%{_datadir}/bash-completion/completions/rng-ckpt
%{_mandir}/man1/*
%{_mandir}/man5/*

%files devel
%{_includedir}/rngckpt*
%{_libdir}/librngckpt.so
%{_libdir}/pkgconfig/rngckpt.pc
%{_mandir}/man3/*

%files slurm
%dir %{_sysconfdir}/slurm/plugstack.conf.d
%config(noreplace) %{_sysconfdir}/slurm/plugstack.conf.d/rng-ckpt.conf
%{_libdir}/slurm/rng_ckpt.so
%{_libexecdir}/rng-ckpt
%{_datadir}/rng-ckpt/shim
%{_mandir}/man8/*
