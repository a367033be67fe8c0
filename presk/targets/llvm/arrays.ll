; Puts the addresses of NumPy arrays in a table, which takes Python ten times as long.
;
; %wanted has the array type and the size of an object's header; then for each array its slot of the
; table, its dtype, its rank and its lengths. After the header, NumPy's ABI gives an array's
;
;     0 data; 8 rank; 16 lengths; 40 dtype; 48 flags
;
; The result is 0 at the first object that is no such array, or is not contiguous and aligned.
define i64 @presk_fill(ptr %wanted, ptr %objects, i64 %count) nounwind {
entry:
  %array.type = load ptr, ptr %wanted
  %header.at = getelementptr i8, ptr %wanted, i64 8
  %header = load i64, ptr %header.at
  %first = getelementptr i8, ptr %wanted, i64 16
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %take]
  %own = phi ptr [%first, %entry], [%length.wanted.at, %take]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %object, label %done
object:
  %object.at = getelementptr ptr, ptr %objects, i64 %number
  %start = load ptr, ptr %object.at
  %array = getelementptr i8, ptr %start, i64 %header
  %type.at = getelementptr i8, ptr %array, i64 -8
  %type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %type, %array.type
  br i1 %is.array, label %fields, label %refuse
fields:
  %rank.at = getelementptr i8, ptr %array, i64 8
  %lengths.at = getelementptr i8, ptr %array, i64 16
  %dtype.at = getelementptr i8, ptr %array, i64 40
  %flags.at = getelementptr i8, ptr %array, i64 48
  %dtype.wanted.at = getelementptr i8, ptr %own, i64 8
  %rank.wanted.at = getelementptr i8, ptr %own, i64 16
  %lengths.wanted = getelementptr i8, ptr %own, i64 24
  %rank.short = load i32, ptr %rank.at
  %rank = sext i32 %rank.short to i64
  %lengths = load ptr, ptr %lengths.at
  %dtype = load ptr, ptr %dtype.at
  %flags = load i32, ptr %flags.at
  %dtype.wanted = load ptr, ptr %dtype.wanted.at
  %rank.wanted = load i64, ptr %rank.wanted.at
  %layout = and i32 %flags, 257
  %is.plain = icmp eq i32 %layout, 257
  %has.dtype = icmp eq ptr %dtype, %dtype.wanted
  %has.rank = icmp eq i64 %rank, %rank.wanted
  %has.both = and i1 %has.dtype, %has.rank
  %fits = and i1 %has.both, %is.plain
  br i1 %fits, label %axes, label %refuse
axes:
  %axis = phi i64 [0, %fields], [%later, %compare]
  %length.wanted.at = getelementptr i64, ptr %lengths.wanted, i64 %axis
  %all = icmp eq i64 %axis, %rank
  br i1 %all, label %take, label %compare
compare:
  %length.at = getelementptr i64, ptr %lengths, i64 %axis
  %length = load i64, ptr %length.at
  %length.wanted = load i64, ptr %length.wanted.at
  %later = add i64 %axis, 1
  %same = icmp eq i64 %length, %length.wanted
  br i1 %same, label %axes, label %refuse
take:
  %data = load ptr, ptr %array
  %slot = load ptr, ptr %own
  store ptr %data, ptr %slot
  %following = add i64 %number, 1
  br label %next
done:
  ret i64 1
refuse:
  ret i64 0
}
