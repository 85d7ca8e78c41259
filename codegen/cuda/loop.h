// What the files that print a CUDA loop kernel share.
#pragma once

#include "codegen/cuda/cuda.h"

// How a loop's rows and columns are dealt out to threads. A thread takes a *pack* of neighbouring columns at
// a time, and a block is `down` teams of `across` threads. The templates explain each.
typedef enum {
    DEAL_PACKS, // a thread has one pack of each row in its block of rows, or shares them with other teams
    DEAL_ROWS,  // a team has whole rows, to reduce them
    DEAL_DESTINATIONS, // a warp has the rows that a short scatter sends to its own share of the indices
    DEAL_SEGMENTS,     // a thread has one pack of some rows that a long scatter sends to one place
    DEAL_STRETCHES,    // a thread has some neighbouring rows of a running sum
} Deal;

typedef struct {
    Deal deal;
    int lanes, across, down;
    int64_t packs;          // in a row
    int64_t chunks;         // DEAL_ROWS: the packs of a row that each thread takes
    bool holds_row;         // DEAL_ROWS: in registers, from one sweep to the next
    int64_t tall;           // DEAL_ROWS: the rows of a block of threads
    int64_t owners;         // DEAL_DESTINATIONS: the shares
    int64_t tiles, stretch; // DEAL_STRETCHES: blocks of threads down a block of rows, and a thread's rows
    int64_t blocks, shared_bytes;
    int64_t round_trips; // to memory, that a thread may have to make one after another
} Geometry;

// geometry.c
Geometry loop_geometry(const Kernel *k);
// The first of that kind, or NULL.
const Instr *find_instr(const Kernel *k, InstrKind kind);
// Whether a thread moves the instruction's elements as a pack.
bool moves_packs(const Kernel *k, const Instr *instr);
// Whether every whole pack of that many lanes can move in one aligned access, or in a few of 16 bytes.
bool is_aligned(const Kernel *k, const Instr *instr, int lanes);
// Whether it reads something as large as the domain, and not one row over and over.
bool reads_each_row(const Kernel *k, const Instr *instr);

// sweeps.c: for rows that are too long to hold. It sweeps them as few times as it can.
void merge_sweeps(Kernel *k, Arena *arena);

typedef struct {
    Printer *p;
    const Kernel *k;
    Geometry g;
    Arena arena;
} Loop;

#define LINE(...) print_line(l->p, __VA_ARGS__)

// row.c: the statements for a row, or for a pack of it.
void print_statements(Loop *l);
// Those that return the index of a scatter's row.
void print_destination(Loop *l);
// The template argument, address, stride and lane count of a pack's load or store, with no last bracket.
const char *pack_access(Loop *l, const Instr *instr, const char *more_offset);
// Names the members of `place`.
void print_place(Loop *l);
// What lasts from row to row, before them and after them.
void print_carried(Loop *l);
void print_column_sums(Loop *l);

// loop.c. A kernel's arguments end with its scratch memory, if it has any, and then the halt flag.
int adapt_loop(Kernel *k, Arena *arena);
// Prints what follows the arguments and `block`, and sets the grid and the modelled time.
void print_loop_body(Printer *p, KernelInfo *info);

// segments.c: the launches of DEAL_SEGMENTS.
int segment_launches(const Kernel *k);
int64_t segment_scratch_bytes(const Kernel *k, const Geometry *g);
void print_by_segments(Loop *l, KernelInfo *info);
