#include "relay/bash.h"

#include "base/text.h"
#include "relay/proc.h"

#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <unistd.h>

#define TABLE "trap_list"

enum {
    SYMBOLS_AT_ONCE = 256
};

typedef ElfW(Addr) address_t;
typedef ElfW(Ehdr) header_t;
typedef ElfW(Shdr) section_t;
typedef ElfW(Sym) symbol_t;

static int open_part(pid_t pid, const char *name)
{
    char path[64];
    text_format(path, sizeof path, "/proc/%d/%s", pid, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static bool read_at(int fd, uint64_t offset, void *data, size_t size)
{
    return pread(fd, data, size, (off_t)offset) == (ssize_t)size;
}

static bool read_section(int program, const header_t *header, size_t index, section_t *section)
{
    return index < header->e_shnum &&
           read_at(program, header->e_shoff + index * sizeof *section, section, sizeof *section);
}

/* The table's address in the file, or 0. */
static address_t find_table(int program, const header_t *header)
{
    section_t symbols = {0};
    section_t names;
    symbol_t batch[SYMBOLS_AT_ONCE];
    char name[sizeof TABLE];
    for (size_t i = 0; symbols.sh_type != SHT_DYNSYM; i++)
        if (!read_section(program, header, i, &symbols))
            return 0;
    if (!read_section(program, header, symbols.sh_link, &names))
        return 0;
    for (uint64_t at = 0; at < symbols.sh_size; at += sizeof batch) {
        size_t size = symbols.sh_size - at < sizeof batch ? symbols.sh_size - at : sizeof batch;
        if (!read_at(program, symbols.sh_offset + at, batch, size))
            return 0;
        for (size_t i = 0; i < size / sizeof *batch; i++)
            if (ELF64_ST_TYPE(batch[i].st_info) == STT_OBJECT && batch[i].st_size >= 32 * sizeof(address_t) &&
                read_at(program, names.sh_offset + batch[i].st_name, name, sizeof name) &&
                memcmp(name, TABLE, sizeof name) == 0)
                return batch[i].st_value;
    }
    return 0;
}

/* Where the program's entry point was loaded, or 0. */
static address_t find_entry(pid_t pid)
{
    ElfW(auxv_t) item = {0};
    int fd = open_part(pid, "auxv");
    if (fd < 0)
        return 0;
    while (item.a_type != AT_ENTRY && read(fd, &item, sizeof item) == sizeof item)
        continue;
    close(fd);
    return item.a_type == AT_ENTRY ? item.a_un.a_val : 0;
}

bool bash_lacks_trap(pid_t pid, int number)
{
    header_t header = {0};
    address_t trap = 1;
    int program = proc_is_shell(pid) ? open_part(pid, "exe") : -1;
    if (program < 0)
        return false;
    bool native = read_at(program, 0, &header, sizeof header) && header.e_ehsize == sizeof header;
    address_t table = native ? find_table(program, &header) : 0;
    close(program);
    address_t entry = table ? find_entry(pid) : 0;
    int memory = entry ? open_part(pid, "mem") : -1;
    if (memory < 0)
        return false;
    bool known = read_at(memory, entry - header.e_entry + table + (size_t)number * sizeof trap, &trap, sizeof trap);
    close(memory);
    return known && !trap;
}
