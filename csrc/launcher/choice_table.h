// Binds a call whose sizes are new, without Python. torch_cutlass/runtime/choice_tables.py fills it.
//
//   call's form -> table -> the selector whose guards hold -> size class -> tactic
//               -> the template whose guards hold -> program
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "launcher/program.h"
#include "launcher/tape.h"

namespace tc {

// A program whose sizes, strides and schedules are values of a tape.
struct Template {
  Tape tape;
  Program program;
  std::vector<TcPatch> patches;
};

// The part of a trace that comes before the choice of a kernel.
struct Selector {
  int64_t number;
  Tape tape;
  // The values that make up the size class.
  std::vector<int32_t> outputs;
  std::unordered_map<std::string, int64_t> tactic_by_class;
  std::unordered_map<int64_t, std::vector<Template>> templates_by_tactic;
};

// For all calls of one form. Safe to share between threads.
class ChoiceTable {
 public:
  // Whether there is a template for these axes. If so, it fills in `program`, unless that is null.
  bool bind(const int64_t* axes, Program* program);

  // The number of the selector for these axes, or -1. It writes their size class.
  int64_t select(const int64_t* axes, int64_t* size_class);
  void add(Selector selector);
  // These two do nothing unless a selector holds for the axes.
  void assign(const int64_t* axes, int64_t tactic);
  void add(const int64_t* axes, int64_t tactic, Template traced);

  // Where Python builds the next selector or template.
  Template draft;

 private:
  Selector* find(const int64_t* axes);

  std::mutex mutex_;
  std::vector<Selector> selectors_;
  // Of the last tape that ran, and the bytes of the size class that `find` got.
  std::vector<double> values_;
  std::string size_class_;
};

// An op's tables, by form.
class ChoiceTables {
 public:
  std::shared_ptr<ChoiceTable> find(std::string_view form);
  // A null table removes the entry.
  void put(std::string_view form, std::shared_ptr<ChoiceTable> table);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<ChoiceTable>> tables_;
};

}  // namespace tc
