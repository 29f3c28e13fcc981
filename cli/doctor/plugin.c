/* What the plugin was built for. That is read from the file: a plugin that was linked with -z now cannot be loaded
 * outside Slurm's programs. */
#include "doctor.h"
#include "store/file.h"

#include <link.h>
#include <string.h>

typedef ElfW(Ehdr) header_t;
typedef ElfW(Shdr) section_t;
typedef ElfW(Sym) symbol_t;

static bool copy_out(const bytes_t *file, uint64_t offset, void *out, size_t size)
{
    if (offset > file->size || size > file->size - offset)
        return false;
    memcpy(out, file->data + offset, size);
    return true;
}

static bool read_section(const bytes_t *file, const header_t *header, uint64_t index, section_t *section)
{
    return index < header->e_shnum &&
           copy_out(file, header->e_shoff + index * sizeof *section, section, sizeof *section);
}

/* The variable that SPANK_PLUGIN defines: major << 16 | minor << 8 | patch. */
static bool read_version(const bytes_t *file, uint32_t *version)
{
    static const char wanted[] = "plugin_version";
    char name[sizeof wanted];
    header_t header;
    section_t table = {0};
    section_t names;
    section_t home;
    symbol_t symbol;
    if (!copy_out(file, 0, &header, sizeof header) || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
        return false;
    for (uint64_t index = 0; table.sh_type != SHT_DYNSYM; index++)
        if (!read_section(file, &header, index, &table))
            return false;
    if (!read_section(file, &header, table.sh_link, &names))
        return false;
    for (uint64_t at = 0; at < table.sh_size && copy_out(file, table.sh_offset + at, &symbol, sizeof symbol);
         at += sizeof symbol)
        if (copy_out(file, names.sh_offset + symbol.st_name, name, sizeof name) && !memcmp(name, wanted, sizeof name))
            return read_section(file, &header, symbol.st_shndx, &home) &&
                   copy_out(file, home.sh_offset + symbol.st_value - home.sh_addr, version, sizeof *version);
    return false;
}

/* The absolute path among the file's strings that has this ending. */
static void find_path(const bytes_t *file, const char *ending, path_t *path)
{
    rngckpt_error_t ignored;
    const char *start = file->size ? memmem(file->data, file->size, ending, strlen(ending) + 1) : NULL;
    while (start && start > file->data && start[-1])
        start--;
    if (start)
        path_format(path, &ignored, "%s", strchr(start, '/'));
}

/* A name that is not absolute is looked for in each directory of PluginDir. */
static int find_plugin(const site_t *site, const char *name, path_t *path, rngckpt_error_t *err)
{
    if (name[0] == '/')
        return path_format(path, err, "%s", name);
    for (const char *at = site->plugin_dirs; *at; at += *at == ':') {
        int size = (int)strcspn(at, ":");
        if (!path_format(path, err, "%.*s/%s", size, at, name) && path_exists(path->text))
            return 0;
        at += size;
    }
    return error_set(err, RNGCKPT_NONE, "%s is not in PluginDir, which is %s", name, site->plugin_dirs);
}

bool check_plugin(report_t *report, const site_t *site, const char *name, built_in_t *paths)
{
    rngckpt_error_t err;
    path_t path;
    bytes_t file = {0};
    uint32_t version = 0;
    bool fits = false;
    if (find_plugin(site, name, &path, &err) || file_read(path.text, &file, &err)) {
        report_add(report, "plugin", VERDICT_FAIL,
                   "install it for every user to read, and give its full path in plugstack.conf", "%s", err.text);
    } else if (!read_version(&file, &version)) {
        report_add(report, "plugin", VERDICT_FAIL, "install it again", "%s is not a Slurm plugin for this machine",
                   path.text);
    } else if (version >> 8 != site->release) {
        report_add(report, "plugin", VERDICT_FAIL, "build it again with this Slurm's headers (--with-slurm=PREFIX)",
                   "%s was built for Slurm %u.%02u, so %u.%02u does not load it", path.text, version >> 16,
                   version >> 8 & 0xff, site->release >> 8, site->release & 0xff);
    } else {
        report_add(report, "plugin", VERDICT_OK, NULL, "%s was built for this release", path.text);
        fits = true;
    }
    find_path(&file, "/" PACKAGE "/task-exit", &paths->helper);
    find_path(&file, "/" PACKAGE "/shim", &paths->shim);
    bytes_free(&file);
    return fits;
}
