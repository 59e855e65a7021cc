// The union of two sets, each written as its members with commas between them.
//
//   clang --target=wasm32 -O2 -mbulk-memory -nostdlib -Wl,--no-entry,--strip-all -o sets.wasm sets.c

#include <stdint.h>

#define EXPORT(name) __attribute__((export_name(name)))
#define PAGE_BYTES 65536

typedef struct {
  const unsigned char *text;
  uint32_t length;
} Member;

// The linker puts this after the module's own data.
extern unsigned char __heap_base; // NOLINT(*-reserved-identifier,cert-dcl*)
static unsigned char *unused;

// Memory that lasts until the next call. Growing past the limit traps.
static void *take(uint32_t bytes) {
  unsigned char *start = unused;
  unused += (bytes + 7) & ~7U;
  uintptr_t pages = (uintptr_t)unused / PAGE_BYTES + 1;
  if (pages > __builtin_wasm_memory_size(0)) {
    __builtin_wasm_memory_grow(0, pages - __builtin_wasm_memory_size(0));
  }
  return start;
}

// Every call begins here, so all that the last one took is free again.
EXPORT("alloc") void *alloc(uint32_t bytes) {
  unused = &__heap_base;
  return take(bytes);
}

static int compare(Member a, Member b) {
  for (uint32_t i = 0; i < a.length && i < b.length; i++) {
    if (a.text[i] != b.text[i]) {
      return a.text[i] - b.text[i];
    }
  }
  return (int)a.length - (int)b.length;
}

// Adds a set's members to the sorted list that ends at `end`, and returns its new end.
static Member *add(Member *list, Member *end, const unsigned char *set, uint32_t length) {
  for (uint32_t from = 0, to = 0; from < length; from = ++to) {
    while (to < length && set[to] != ',') {
      to++;
    }
    Member member = {set + from, to - from};
    Member *place = end;
    while (place > list && compare(place[-1], member) > 0) {
      place--;
    }
    if (member.length > 0 && (place == list || compare(place[-1], member) != 0)) {
      for (Member *later = end++; later > place; later--) {
        *later = later[-1];
      }
      *place = member;
    }
  }
  return end;
}

EXPORT("merge_sets")
uint64_t merge_sets(const unsigned char *a, uint32_t a_length, const unsigned char *b,
                    uint32_t b_length) {
  Member *list = take(((a_length + b_length) / 2 + 2) * sizeof *list);
  Member *end = add(list, add(list, list, a, a_length), b, b_length);
  unsigned char *result = take(a_length + b_length + 2);
  uint32_t length = 0;
  for (Member *member = list; member < end; member++) {
    for (uint32_t i = 0; i < member->length; i++) {
      result[length++] = member->text[i];
    }
    result[length++] = ',';
  }
  return (uint64_t)(uintptr_t)result << 32 | (length > 0 ? length - 1 : 0);
}
